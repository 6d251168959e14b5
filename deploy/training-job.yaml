# Trains examples/train.py on two pods, against a release of the chart named "shardkeep". A pod that
# fails takes the other with it, and their replacements resume from the latest checkpoint.
# docs/deploy.md says how to make the image, the ConfigMap and the Secret.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives each pod a name, such as train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: trainer
          # Any image with PyTorch and the Shardkeep wheel.
          image: registry.example.com/trainer
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --nproc-per-node=1
            - --master-addr=train-0.train
            - --master-port=29500
            - /example/train.py
            - example
            - "20"
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: SHARDKEEP_SERVER
              value: shardkeep.$(NAMESPACE).svc:7070
            - name: SHARDKEEP_TOKEN
              valueFrom: {secretKeyRef: {name: shardkeep-trainers, key: token}}
            # Without TLS, leave out this and the volume "authority".
            - name: SHARDKEEP_CA_CERT
              value: /etc/shardkeep/ca.crt
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: example, mountPath: /example, readOnly: true}
            - {name: authority, mountPath: /etc/shardkeep, readOnly: true}
      volumes:
        - name: example
          configMap: {name: shardkeep-example}
        - name: authority
          secret:
            secretName: shardkeep-trainers
            items: [{key: ca.crt, path: ca.crt}]
