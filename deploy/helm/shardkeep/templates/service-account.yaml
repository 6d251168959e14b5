apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "shardkeep.name" . }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
