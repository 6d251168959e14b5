{{- /* An upgrade with --reuse-values may have no `web` at all. */}}
{{- if (.Values.web).enabled }}
{{- $name := printf "%s-web" (include "shardkeep.name" .) }}
{{- $tls := .Values.tls.secret }}
# The read-only gateway. It keeps nothing, so any replica can answer any request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.web.replicas }}
  selector:
    matchLabels:
      {{- include "shardkeep.selector" . | nindent 6 }}
      app.kubernetes.io/component: web
  template:
    metadata:
      labels:
        {{- include "shardkeep.selector" . | nindent 8 }}
        app.kubernetes.io/component: web
    spec:
      terminationGracePeriodSeconds: 15
      {{- include "shardkeep.podSettings" (dict "root" . "own" .Values.web) | trim | nindent 6 }}
      containers:
        - name: web
          {{- include "shardkeep.containerSettings" . | trim | nindent 10 }}
          command: [shardkeep, web]
          args:
            - --server={{ include "shardkeep.address" . }}
            - --listen=0.0.0.0:7080
            {{- range $suffix := list "" ".NAMESPACE" ".NAMESPACE.svc" ".NAMESPACE.svc.cluster.local" }}
            - --allow-host={{ $name }}{{ replace "NAMESPACE" $.Release.Namespace $suffix }}
            {{- end }}
            {{- range .Values.web.hosts }}
            - {{ print "--allow-host=" . | quote }}
            {{- end }}
            {{- if .Values.auth.insecure }}
            - --insecure
            {{- end }}
            {{- if $tls }}
            - --ca-cert=/etc/shardkeep/tls/ca.crt
            - --tls-cert=/etc/shardkeep/tls/tls.crt
            - --tls-key=/etc/shardkeep/tls/tls.key
            {{- end }}
          ports:
            - {name: web, containerPort: 7080}
          # Neither asks the server, so that the page can say when that is down.
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            httpGet: {path: /-/health, port: 7080, scheme: {{ ternary "HTTP" "HTTPS" (empty $tls) }}}
            timeoutSeconds: 10
          {{- end }}
          resources: {{- toYaml .Values.web.resources | nindent 12 }}
          {{- if $tls }}
          volumeMounts:
            - {name: tls, mountPath: /etc/shardkeep/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: {{ quote $tls }}
            defaultMode: 288  # 0440
            items:
              {{- range list "ca.crt" "tls.crt" "tls.key" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "shardkeep.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "shardkeep.selector" . | nindent 4 }}
    app.kubernetes.io/component: web
  ports:
    - {name: web, port: 7080, targetPort: web}
{{- end }}
