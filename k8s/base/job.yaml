apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Change these two and PET_NNODES together.
  completions: 2
  parallelism: 2
  # This counts failed pods, and all the pods of a job fail together: 2 pods, 3 retries.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # A halt that a restart would only repeat: a bad step (65), or `strict` (78).
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [65, 78]}
      # A halt that accuses a machine.
      - action: Count
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      # Preemption or eviction.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ddp-sentinel
    spec:
      restartPolicy: Never
      subdomain: train
      automountServiceAccountToken: false
      # Or a Service called ddp-sentinel-metrics would set DDP_SENTINEL_METRICS_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: ddp-sentinel:0.1.0
          command: [sentinel-run]
          args: [examples/train.py, --steps=3000]
          env:
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "2"}
            - {name: PET_MASTER_ADDR, value: $(JOB_NAME)-0.$(JOB_NAME)}
            - {name: PET_MASTER_PORT, value: "29500"}
            - {name: DDP_SENTINEL_POLICY, value: skip}
            - {name: DDP_SENTINEL_OUT_DIR, value: /incidents}
            - {name: DDP_SENTINEL_METRICS_HOST, value: 0.0.0.0}
            # Two of the PodMonitor's scrape intervals.
            - {name: DDP_SENTINEL_METRICS_LINGER, value: "30"}
          ports:
            - {name: rendezvous, containerPort: 29500}
            - {name: metrics, containerPort: 29600}
          lifecycle:
            # The first pod to exit with 65 gets the others deleted, perhaps before the culprit's has been scraped.
            # This holds back their SIGTERM for more than a scrape interval.
            preStop:
              sleep: {seconds: 20}
          # The launcher writes a halt's summary to the termination log; any other failure shows its last lines.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: incidents, mountPath: /incidents}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: incidents
          persistentVolumeClaim: {claimName: train-incidents}
        - name: tmp
          emptyDir: {}
        # The default 64 MB is too small for NCCL and for DataLoader workers.
        - name: shm
          emptyDir: {medium: Memory}
