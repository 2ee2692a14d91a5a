# It needs the KubeRay operator, and the Secret `nas` that docs/deploy.md makes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aspect-nas
resources:
  - network.yaml
  - postgres.yaml
  - ray.yaml
  - service.yaml
  - volumes.yaml
images:
  - name: aspect-nas
    newName: aspect-nas # where you pushed it
    newTag: 0.1.0
