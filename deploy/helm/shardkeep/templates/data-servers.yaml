{{- if .Values.dataServers.replicas -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shardkeep.name" . }}-data
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.dataServers.replicas }}
  # Time for a new one to register before an old one goes.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "shardkeep.selector" . | nindent 6 }}
      app.kubernetes.io/component: data
  template:
    {{- include "shardkeep.pod" (dict "root" . "role" "data") | trim | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "shardkeep.name" . }}-data
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "shardkeep.selector" . | nindent 6 }}
      app.kubernetes.io/component: data
{{- end }}
