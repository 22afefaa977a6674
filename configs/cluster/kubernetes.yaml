# Two pods of eight GPUs each. Push the image that the Dockerfile builds and name it below, put config.yaml and the data
# on a ReadWriteMany claim called finetune-data, then:  kubectl apply -f configs/cluster/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: finetune
spec:
  clusterIP: None  # headless: it gives each pod a name, such as finetune-0.finetune
  publishNotReadyAddresses: true
  selector:
    job-name: finetune
---
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
spec:
  completionMode: Indexed
  completions: 2  # completions, parallelism and PET_NNODES must all equal the number of pods
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: FailJob  # a bug, a bad config, bad data or divergence: another try would end the same way
        onExitCodes: {operator: In, values: [1, 2, 3, 5]}
  template:
    spec:
      subdomain: finetune
      restartPolicy: Never
      terminationGracePeriodSeconds: 60  # SIGTERM makes the run save a checkpoint
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: finetune
          image: finetune:0.1.0
          args: [train, --config, /data/config.yaml, --run_directory, /data/run, --resume, --max_restarts, "3",
                 --metrics_port, "0.0.0.0:9400"]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_MASTER_ADDR, value: finetune-0.finetune}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: HF_HOME, value: /data/huggingface}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          ports:
            - {name: metrics, containerPort: 9400}
          resources:
            requests: {cpu: "16", memory: 128Gi}
            limits: {nvidia.com/gpu: 8, memory: 128Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: finetune-data}
        - name: shared-memory  # the default of 64 MiB is too little for NCCL
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
