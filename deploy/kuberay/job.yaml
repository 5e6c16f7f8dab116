# One launch on a cluster of its own, which ends with it.
# It needs the Secret `plait-settings`, and your own names for the images. See docs/lab.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: plait-quickstart
spec:
  entrypoint: plait run experiment=quickstart
  backoffLimit: 2  # A new attempt goes on from the store's last checkpoint.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}  # It runs drivers and no steps.
      template:
        spec:
          restartPolicy: Never
          securityContext: &user {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: head
              image: plait:cpu
              envFrom: &settings [{secretRef: {name: plait-settings}}]
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext: *user
            terminationGracePeriodSeconds: 900
            containers:
              - name: worker
                image: plait:cpu
                envFrom: *settings
                resources: {limits: {cpu: "4", memory: 16Gi}}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext: *user
            terminationGracePeriodSeconds: 900
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: plait:cuda
                envFrom: *settings
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}}
      - groupName: tpu  # One v5e chip a pod, on GKE.
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        numOfHosts: 1
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext: *user
            terminationGracePeriodSeconds: 900
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
              cloud.google.com/gke-tpu-topology: 1x1
            containers:
              - name: worker
                image: plait:tpu
                envFrom: *settings
                resources: {limits: {cpu: "8", memory: 32Gi, google.com/tpu: "1"}}
