# A collector on every node. It needs the secret `collector`: docs/managers.md#installing-in-kubernetes has the steps.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: collector, namespace: joulebook}
spec:
  selector: {matchLabels: {app: joulebook-collector}}
  template:
    metadata: {labels: {app: joulebook-collector}}
    spec:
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
            - --watcher=http://watcher.joulebook:9741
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
            # The two read other users' /proc/PID/io and /proc/PID/environ.
            capabilities: {drop: [ALL], add: [DAC_READ_SEARCH, SYS_PTRACE]}
          volumeMounts:
            - {name: settings, mountPath: /etc/joulebook}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: spool, mountPath: /spool}
            - {name: token, mountPath: /secret}
      volumes:
        - {name: settings, configMap: {name: joulebook}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: spool, hostPath: {path: /var/lib/joulebook-collector, type: DirectoryOrCreate}}
        - {name: token, secret: {secretName: collector, defaultMode: 0400}}
