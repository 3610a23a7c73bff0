# A Ray cluster and two frontends, for KubeRay 1.6 or later. This has never been applied.
#
#   docker build --target ray -t hotslot:ray .    # Then make it available to the nodes.
#   kubectl create secret generic llm-keys --from-literal=api-key=KEY --from-literal=hf-token=TOKEN
#   kubectl apply -f configs/kuberay.yaml
#
# Only a gated or private model needs hf-token. To reload, edit the ConfigMap and apply it again.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llm-config
data:
  hotslot.toml: |
    model = "ibm-granite/granite-4.0-350m"
    ray_address = "auto"
    replicas = 2
    max_replicas = 8
    threads = 8  # The cores of one worker.
    spare_wait_seconds = 300  # A reload first asks the autoscaler for one more worker.
    kv_cache_memory_bytes = "4G"
    log_format = "json"
---
# The workers share one download. Its storage class must allow ReadWriteMany, as NFS does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llm-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: llm
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}  # KubeRay keeps the token in a secret of the cluster's name.
  enableInTreeAutoscaling: true  # Adds a worker when Serve wants another replica.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            image: hotslot:ray
            env:
              - &hub-token  # Before a worker has joined, any node may look up the model's commit.
                name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: llm-keys, key: hf-token, optional: true}
            resources:
              limits: {cpu: 2, memory: 8Gi}
  workerGroupSpecs:
    - groupName: replicas
      replicas: 2
      minReplicas: 2
      maxReplicas: 9  # One more than max_replicas, for a reload.
      rayStartParams:
        object-store-memory: "1000000000"
      template:
        spec:
          securityContext: {fsGroup: 10001}  # Lets the image's user write to the volume.
          containers:
            - name: worker
              image: hotslot:ray
              env:
                - *hub-token
              resources:
                limits: {cpu: 8, memory: 16Gi}
              volumeMounts:
                - {name: models, mountPath: /models}
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: llm-models}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-frontend
spec:
  replicas: 2
  selector:
    matchLabels: {app: llm-frontend}
  template:
    metadata:
      labels: {app: llm-frontend}
    spec:
      containers:
        - name: frontend
          image: hotslot:ray
          command: [sh, -c]
          args:
            - >-
              ray start --address llm-head-svc:6379 --num-cpus 0 --object-store-memory 1000000000
              && exec hotslot serve --config /config/hotslot.toml
          env:
            - name: HOTSLOT_API_KEY
              valueFrom:
                secretKeyRef: {name: llm-keys, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: llm-keys, key: hf-token, optional: true}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: llm, key: auth_token}
          resources:
            limits: {cpu: 2, memory: 4Gi}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: config, mountPath: /config}  # With a subPath, edits would never arrive.
      volumes:
        - name: config
          configMap: {name: llm-config}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app: llm-frontend}
  sessionAffinity: ClientIP  # Each frontend has its own stored responses, and its own prefixes.
  ports:
    - {port: 8000}
---
# Whoever reaches Ray's ports can run code there.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-ray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: llm}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: llm}
        - podSelector:
            matchLabels: {app: llm-frontend}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-frontend
spec:
  podSelector:
    matchLabels: {app: llm-frontend}
  ingress:
    - ports:
        - {port: 8000}
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: llm}
        - podSelector:
            matchLabels: {app: llm-frontend}
---
# Even without a dashboard, Ray's head starts an API server that asks the cloud's metadata service.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-head
spec:
  podSelector:
    matchLabels: {ray.io/cluster: llm, ray.io/node-type: head}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector: {}
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.169.254/32]}
