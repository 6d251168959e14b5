{{/* Refuses values that do not go together. values.schema.json checks each one alone. */}}
{{- define "shardkeep.checks" -}}
{{- with .Values }}
{{- if not .image.repository }}
{{- fail "set image.repository: build the Dockerfile and push it to a registry of yours" }}
{{- end }}
{{- if not (or .auth.secret .tls.requireClientCertificates .auth.insecure) }}
{{- fail "any pod could read and delete checkpoints: set auth.secret or tls.requireClientCertificates, or auth.insecure to allow that" }}
{{- end }}
{{- if and .tls.requireClientCertificates (not .tls.secret) }}
{{- fail "tls.requireClientCertificates needs tls.secret" }}
{{- end }}
{{- if and (.web).enabled .tls.requireClientCertificates }}
{{- fail "the gateway would let in callers that have no certificate: web.enabled does not go with tls.requireClientCertificates" }}
{{- end }}
{{- if .objectStore.url }}
{{- if .volume.existingClaim }}
{{- fail "volume.existingClaim would not be used: with objectStore.url the checkpoints are in the bucket" }}
{{- end }}
{{- else if .dataServers.replicas }}
{{- fail "data servers need objectStore.url" }}
{{- else if compact (values .objectStore) }}
{{- fail "the other objectStore values need objectStore.url" }}
{{- end }}
{{- end }}
{{- end }}
