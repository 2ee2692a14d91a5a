apiVersion: v1
kind: Service
metadata:
  name: nas
spec:
  selector: {app: service}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nas
spec:
  strategy: {type: Recreate} # the data volume mounts on one node
  selector:
    matchLabels: {app: service}
  template:
    metadata:
      labels: {app: service}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: aspect-nas
          args:
            - nas
            - serve
            - --host=0.0.0.0
            - --data-dir=/data
            - --allow-host=nas
            - --allow-host=nas.aspect-nas.svc
          env:
            - {name: NAS_DB, value: "postgresql://nas@postgres:5432/nas"}
            - {name: NAS_RAY, value: "nas-head-svc:6379"}
            - {name: NAS_RAY_WAIT, value: 15m} # the GPU group starts from no nodes
            - {name: NAS_CHECKPOINTS, value: /checkpoints}
            - name: NAS_TOKEN
              valueFrom: {secretKeyRef: {name: nas, key: nas_token}}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: nas, key: postgres_password}}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: nas, key: auth_token}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe: # not /healthz: a search outlasts a restart of the database
            tcpSocket: {port: http}
            initialDelaySeconds: 60
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: cache, mountPath: /cache}
            - {name: objects, mountPath: /dev/shm} # for the driver's Ray node
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
        - {name: cache, emptyDir: {}}
        - {name: objects, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
