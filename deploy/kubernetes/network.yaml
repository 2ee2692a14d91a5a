# Nothing reaches a pod of the namespace, except as the policies below allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
# A search's driver is a Ray node in the service's pod. Nodes call each other on any free port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: &nodes
    matchExpressions: [{key: app, operator: In, values: [ray, service]}]
  ingress:
    - from: [{podSelector: *nodes}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: service
spec:
  podSelector:
    matchLabels: {app: service}
  ingress:
    - ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app: postgres}
  ingress:
    - from: [{podSelector: {matchLabels: {app: service}}}]
      ports: [{port: 5432}]
