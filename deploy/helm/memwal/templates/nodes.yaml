{{- $name := include "memwal.name" . }}
{{- $data := required "set data to s3://bucket/prefix" .Values.data }}
{{- $s3 := .Values.s3 }}
{{- /* With --reuse-values, a release that has neither of these gets no defaults for them. */}}
{{- $auth := .Values.auth | default dict }}
{{- $tls := (.Values.tls).existingSecret }}
{{- $scheme := empty $tls | ternary "HTTP" "HTTPS" }}
{{- $ipv6 := eq .Values.ipFamily "IPv6" }}
{{- $components := dict "writer" .Values.writers }}
{{- $hasMergers := gt (int .Values.mergers.replicas) 0 }}
{{- if $hasMergers }}
  {{- $_ := set $components "merger" .Values.mergers }}
{{- end }}
{{- range $component, $nodes := $components }}
{{- $limit := printf "%dMi" (add (div (mul $nodes.memoryMiB 3) 2) 512) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ printf "%s-%s" $name $component | quote }}
  {{- include "memwal.metadata" $ | nindent 2 }}
spec:
  replicas: {{ int $nodes.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "memwal.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      labels:
        {{- include "memwal.selector" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
      annotations:
        # A node reads these only at its start, so a change must replace the pods.
        checksum/config: {{ $.Values.config | sha256sum | quote }}
        checksum/secret: {{ list $.Values.clusterSecret $auth $s3 | toJson | sha256sum | quote }}
        {{- with $.Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name | quote }}
      # A Service named memwal would otherwise add variables that start with MEMWAL_.
      enableServiceLinks: false
      # A node takes up to 30 seconds to stop.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: memwal
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy | quote }}
          args:
            - serve
            - {{ print "--data=" $data | include "memwal.literal" }}
            - --config=/etc/memwal/memwal.toml
            - --role={{ ternary $component "all" $hasMergers }}
            - --memory={{ int $nodes.memoryMiB }}MiB
            - {{ print "--cluster=" $name | quote }}
            - --listen={{ ternary "[::]" "0.0.0.0" $ipv6 }}:8470
            - --advertise={{ ternary "[$(POD_IP)]" "$(POD_IP)" $ipv6 }}:8470
            {{- if $auth.disabled }}
            - --no-auth
            {{- end }}
            {{- if $tls }}
            - --tls-cert=/etc/memwal-tls/tls.crt
            - --tls-key=/etc/memwal-tls/tls.key
            - --tls-ca=/etc/memwal-tls/ca.crt
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: MEMWAL_CLUSTER_SECRET
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.clusterSecret.existingSecret | default $name | quote }}
                  key: MEMWAL_CLUSTER_SECRET
            {{- if not $auth.disabled }}
            - name: MEMWAL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ $auth.existingSecret | default $name | quote }}
                  key: MEMWAL_TOKEN
            {{- end }}
            {{- if or $s3.accessKeyId $s3.existingSecret }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef:
                  name: {{ $s3.existingSecret | default $name | quote }}
                  key: {{ . }}
            {{- end }}
            {{- end }}
            {{- with $s3.region }}
            - name: AWS_REGION
              value: {{ include "memwal.literal" . }}
            {{- end }}
            {{- with $s3.endpoint }}
            - name: AWS_ENDPOINT_URL
              value: {{ include "memwal.literal" . }}
            - name: AWS_ALLOW_HTTP
              value: {{ hasPrefix "http://" . | quote }}
            {{- end }}
            {{- range $.Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8470}
          # Only readiness waits for recovery, so that a long one is not cut short by a restart.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: {{ $nodes.cpu | quote }}, memory: {{ $limit }}}
            limits: {memory: {{ $limit }}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/memwal, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/memwal-tls, readOnly: true}
            {{- end }}
            {{- range $index, $secret := $.Values.secretFiles }}
            - {name: secret-{{ $index }}, mountPath: /etc/memwal-secrets/{{ $secret }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ $name | quote }}
        - name: tmp
          emptyDir: {}
        {{- with $tls }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- range $index, $secret := $.Values.secretFiles }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick $.Values "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ printf "%s-%s" $name $component | quote }}
  {{- include "memwal.metadata" $ | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "memwal.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
{{- end }}
