# A patch that gives the nodes RDMA. The cluster needs a device plugin.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvferry-node
spec:
  template:
    spec:
      containers:
        - name: node
          resources:
            limits:
              # The name under which your device plugin offers the NICs.
              rdma/hca: 1
          # RDMA pins the lent memory and places it near the NICs. Only root gets an added capability.
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {add: [IPC_LOCK, SYS_NICE]}
