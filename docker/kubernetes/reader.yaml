# kubectl cp needs a running pod: kubectl cp replayer-reader:results results
apiVersion: v1
kind: Pod
metadata:
  name: replayer-reader
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: reader
      image: replayer:local
      command: [sleep, "3600"]
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 256Mi}
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: results, mountPath: /home/replayer/results, readOnly: true}
  volumes:
    - {name: results, persistentVolumeClaim: {claimName: replayer-results}}
