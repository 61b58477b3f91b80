# For Kubeflow Trainer v2: two pods of four GPUs. The image needs ddpl on its PATH. Before the first job:
#
#   kubectl create secret generic ddpl --from-literal=token="$(openssl rand -hex 32)"
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ddpl
spec:
  mlPolicy:
    # Sets the PET_* variables, which ddpl reads. It leaves the command as it is.
    torch: {}
  template:
    spec:
      replicatedJobs:
        # Trainer needs this name, the label and the container's name as they are.
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # Each pod's restart counts, and all restart after a stop.
              backoffLimit: 100
              template:
                metadata:
                  annotations:
                    sidecar.istio.io/inject: "false"
                spec:
                  # An unfinished job exits with 75 or 143.
                  restartPolicy: OnFailure
                  # The time that a save has after TERM.
                  terminationGracePeriodSeconds: 120
                  containers:
                    - name: node
                      env:
                        - name: DDPL_TOKEN
                          valueFrom:
                            secretKeyRef: {name: ddpl, key: token}
                      volumeMounts:
                        - {name: runs, mountPath: /runs}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    # Checkpoints must outlive the pods. Both mount the claim, so it needs ReadWriteMany.
                    - name: runs
                      persistentVolumeClaim: {claimName: YOUR-CLAIM}
                    # NCCL and DataLoaders need more than a container's 64 MiB.
                    - name: shm
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: ddpl
spec:
  runtimeRef: {kind: TrainingRuntime, name: ddpl}
  trainer:
    image: YOUR-IMAGE
    command: [ddpl, run, --run-dir, /runs/ddpl, train.py]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 4
