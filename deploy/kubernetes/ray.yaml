apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: nas
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: nas}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600 # a new node must fetch the tokens again
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      include-dashboard: "false"
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "100000000"
    template:
      metadata:
        labels: {app: ray}
      spec:
        securityContext: &user
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: aspect-nas
            ports: [{name: gcs-server, containerPort: 6379}]
            # KubeRay's own probes ask Ray's dashboard agent over HTTP, which ray[tune] does not serve.
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            securityContext: *unprivileged

  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "2000000000"
        # For run.node and serving.node. The autoscaler knows an empty group only by what is declared here.
        resources: '"{\"gpu-group\": 1}"'
      template:
        metadata:
          labels: {app: ray}
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          # Timings compare only on one kind of GPU: with several kinds, add a nodeSelector.
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: aspect-nas
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60}
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
              securityContext: *unprivileged
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
            - {name: cache, emptyDir: {}}
