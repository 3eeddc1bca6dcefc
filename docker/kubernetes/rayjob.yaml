# A capacity search from several pods, with KubeRay. Set the image and --url, and apply results.yaml first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: replayer
spec:
  entrypoint: >-
    replayer capacity short-qa --url http://llm:8000 --wait 10m --budget 1h
    --ray auto --workers 4 --serve-metrics 0.0.0.0:9464
  # Exit codes 1 and 3 are answers, and a retry would send the load again.
  backoffLimit: 0
  activeDeadlineSeconds: 7200
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # The image's RAY_VERSION. Without it, or before 2.53, KubeRay probes with wget, which the image lacks.
    rayVersion: "2.61.0"
    # Or any pod that reaches the head could run code there and read the key. KubeRay makes the token.
    authOptions: {mode: token}
    # The driver runs on the head, so only the head has the key and the results.
    headGroupSpec:
      # Keeps the workers away from the driver's cores.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: &pod
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: &image replayer:local-ray
              env:
                - name: REPLAYER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: replayer, key: api-key, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext: &container
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: results, mountPath: /home/replayer/results}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: results, persistentVolumeClaim: {claimName: replayer-results}}
            - {name: tmp, emptyDir: {}}
    workerGroupSpecs:
      # replicas times num-cpus must be at least --workers.
      - groupName: load
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-cpus: "2"}
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod
            containers:
              - name: worker
                image: *image
                # The extra half is for Ray's own processes. No CPU limit: throttling would make requests late.
                resources:
                  requests: {cpu: 2500m, memory: 4Gi}
                  limits: {memory: 4Gi}
                securityContext: *container
                volumeMounts:
                  - {name: tmp, mountPath: /tmp}
            volumes:
              - {name: tmp, emptyDir: {}}
  # KubeRay's own submitter pod has no security context.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *pod
      containers:
        - name: submitter
          image: *image
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: *container
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
