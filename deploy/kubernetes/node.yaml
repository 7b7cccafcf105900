# A node on each host. Add a nodeSelector, and tolerations for hosts with GPUs, to choose among them.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvferry-node
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kvferry
      app.kubernetes.io/component: node
  # One at a time, so that a node that stops has others to hand its objects to.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  minReadySeconds: 10
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # For the NICs' addresses, and for shared memory with pods that are on the host's network too.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # Keep this at least 10 s above KVFERRY_HAND_OVER_TIMEOUT.
      terminationGracePeriodSeconds: 120
      containers:
        - name: node
          image: kvferry
          args: [node, --metrics_port=9004, --log-format=json]
          env:
            - name: KVFERRY_LOCAL_SERVER_NAME
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVFERRY_MASTER
              valueFrom:
                secretKeyRef: {name: kvferry, key: election}
            - name: KVFERRY_SECRET
              valueFrom:
                secretKeyRef: {name: kvferry, key: secret}
            # Raise the memory below with it.
            - name: KVFERRY_CAPACITY
              value: 16GiB
            - name: KVFERRY_HAND_OVER_TIMEOUT
              value: 100s
            # Its ports are closed while it waits for a master, so the startup probe must outlast this.
            - name: KVFERRY_START_TIMEOUT
              value: 300s
          ports:
            - {name: metrics, containerPort: 9004}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          # A restart loses the node's objects, so this is patient, and does not depend on a master.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 18Gi}
            limits: {memory: 18Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
