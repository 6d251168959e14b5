# The one address that trainers know.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardkeep.name" . }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "shardkeep.selector" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
# Every server, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardkeep.name" . }}-pods
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "shardkeep.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9070, targetPort: metrics}
