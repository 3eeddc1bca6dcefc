# Outlives the Job and the RayJob. Each run writes a new folder in it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: replayer-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
