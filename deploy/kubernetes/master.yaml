# One leader and two standbys. They keep their state in the election's store, so they need no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvferry-master
spec:
  replicas: 3
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kvferry
      app.kubernetes.io/component: master
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set variables such as KVFERRY_MASTER_PORT.
      enableServiceLinks: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: master
          image: kvferry
          args: [master, --rpc_port=50051, --metrics_port=9003, --log-format=json]
          env:
            - name: KVFERRY_RPC_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVFERRY_ELECTION
              valueFrom:
                secretKeyRef: {name: kvferry, key: election}
            - name: KVFERRY_SECRET
              valueFrom:
                secretKeyRef: {name: kvferry, key: secret}
            # Keep this well below the limit on memory.
            - name: KVFERRY_INDEX_BUDGET
              value: 2GiB
          ports:
            - {name: rpc, containerPort: 50051}
            - {name: metrics, containerPort: 9003}
          # A standby is ready too, or a rollout would never end. Callers find the leader in the
          # election's store, not through a Service.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvferry-master
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry
      app.kubernetes.io/component: master
---
# Names every master, for Prometheus and for operators.
apiVersion: v1
kind: Service
metadata:
  name: kvferry-master
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: kvferry
    app.kubernetes.io/component: master
  ports:
    - {name: metrics, port: 9003}
