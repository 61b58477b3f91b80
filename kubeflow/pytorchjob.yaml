# Two pods of four GPUs. The image needs ddpl on its PATH. Before the first job:
#
#   kubectl create secret generic ddpl --from-literal=token="$(openssl rand -hex 32)"
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ddpl
spec:
  runPolicy:
    # Each pod's restart counts, and all restart after a stop.
    backoffLimit: 100
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      # An unfinished job exits with 75 or 143. The policy ExitCode would take 75 as final.
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          # The time that a save has after TERM.
          terminationGracePeriodSeconds: 120
          containers:
            - name: pytorch
              image: YOUR-IMAGE
              command: [ddpl, run, --run-dir, /runs/ddpl, train.py]
              env:
                - name: DDPL_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ddpl, key: token}
              resources:
                limits:
                  nvidia.com/gpu: 4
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
    Worker:
      <<: *replica
      replicas: 1
