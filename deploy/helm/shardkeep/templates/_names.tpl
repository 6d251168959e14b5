{{/* The Service's name. It leaves room for the suffixes of a StatefulSet's labels. */}}
{{- define "shardkeep.name" -}}
{{- $name := ternary .Release.Name (printf "%s-shardkeep" .Release.Name) (contains "shardkeep" .Release.Name) -}}
{{- if or (gt (len $name) 52) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
{{- fail (printf "%s cannot name the Service: it must start with a letter, and have no dot and at most 52 characters" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "shardkeep.address" -}}
{{ include "shardkeep.name" . }}.{{ .Release.Namespace }}.svc:7070
{{- end }}

{{- define "shardkeep.selector" -}}
app.kubernetes.io/name: shardkeep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardkeep.labels" -}}
{{ include "shardkeep.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}
