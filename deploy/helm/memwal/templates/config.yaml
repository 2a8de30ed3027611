apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "memwal.name" . | quote }}
  {{- include "memwal.metadata" . | nindent 2 }}
data:
  memwal.toml: {{ .Values.config | quote }}
