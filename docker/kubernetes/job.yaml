# A capacity search from one pod. Set the image and --url, and apply results.yaml first.
apiVersion: batch/v1
kind: Job
metadata:
  name: replayer
spec:
  # Exit codes 1 and 3 are answers, and a retry would send the load again.
  backoffLimit: 0
  activeDeadlineSeconds: 7200
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A stopped run saves its rows.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # Lets that user write to the volume.
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: replayer
          image: replayer:local
          args:
            - capacity
            - short-qa
            - --url=http://llm:8000
            - --wait=10m
            - --budget=1h
            # A number, since the pod sees all of the node's cores and not only its share.
            - --workers=2
            - --serve-metrics=0.0.0.0:9464
          env:
            - name: REPLAYER_API_KEY
              valueFrom:
                secretKeyRef: {name: replayer, key: api-key, optional: true}
          ports:
            - {name: metrics, containerPort: 9464}
          # A core for each worker and one for the driver. No CPU limit: throttling would make requests late.
          resources:
            requests: {cpu: "3", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: results, mountPath: /home/replayer/results}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: results, persistentVolumeClaim: {claimName: replayer-results}}
        - {name: tmp, emptyDir: {}}
