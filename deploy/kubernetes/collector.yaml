# A collector on every node. docs/managers.md#installing-in-kubernetes has the steps.
apiVersion: v1
kind: ServiceAccount
metadata: {name: collector, namespace: joulebook}  # It has no rights in Kubernetes.
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: collector, namespace: joulebook}
spec:
  selector: {matchLabels: {app: joulebook-collector}}
  template:
    metadata: {labels: {app: joulebook-collector}}
    spec:
      serviceAccountName: collector
      automountServiceAccountToken: false
      hostPID: true  # A cgroup lists only the processes that its reader can see.
      tolerations: [{operator: Exists}]
      containers:
        - name: collector
          image: joulebook
          args:
            - collect
            - --node=$(NODE)
            - --sys-root=/host/sys
            - --spool=/spool
            - --token-file=/secret/token
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # With NVIDIA's runtime, these let NVML see every GPU and hold none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources: {requests: {cpu: 10m, memory: 48Mi}, limits: {memory: 256Mi}}
          securityContext:
            runAsUser: 0  # RAPL's counters are root's.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The two read other users' /proc/PID/io and /proc/PID/environ.
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH, SYS_PTRACE]}
          volumeMounts:
            - {name: settings, mountPath: /etc/joulebook}
            - {name: cert, mountPath: /cert}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: spool, mountPath: /spool}
            - {name: token, mountPath: /secret}
      volumes:
        - {name: settings, configMap: {name: joulebook}}
        - {name: cert, configMap: {name: watcher-cert}}  # Not the secret, since a node may read all of one that it mounts.
        - {name: sys, hostPath: {path: /sys}}
        - {name: spool, hostPath: {path: /var/lib/joulebook-collector, type: DirectoryOrCreate}}
        # Kubernetes writes the pod's node into this token, and the watcher takes it for that node alone.
        - {name: token, projected: {defaultMode: 0400, sources: [{serviceAccountToken: {audience: joulebook, path: token}}]}}
