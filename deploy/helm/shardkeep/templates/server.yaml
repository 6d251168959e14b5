{{- include "shardkeep.checks" . -}}
# Never two at once. A Deployment would start a pod while the one that it replaces still ran.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "shardkeep.name" . }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  replicas: 1
  # With the default policy, a pod that cannot start is not replaced when its settings are mended.
  podManagementPolicy: Parallel
  serviceName: {{ include "shardkeep.name" . }}-pods
  selector:
    matchLabels:
      {{- include "shardkeep.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    {{- $role := ternary "both" "catalog" (empty .Values.dataServers.replicas) }}
    {{- include "shardkeep.pod" (dict "root" . "role" $role) | trim | nindent 4 }}
