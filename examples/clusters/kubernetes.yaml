# Needs the image from the Dockerfile beside this file, a volume claim "data" that holds train.lmdb, and:
#
#     zmqloader keygen cluster.key
#     kubectl create secret generic zmqloader --from-file=key=cluster.key
#
# `kubectl scale deployment pools --replicas 8` works mid-epoch.
apiVersion: v1
kind: Service
metadata: {name: pools}
spec:
  clusterIP: None  # headless, so that the name has each pod's address
  selector: {app: zmqloader-pool}
  ports: [{port: 5555}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pools}
spec:
  replicas: 4
  selector:
    matchLabels: {app: zmqloader-pool}
  template:
    metadata:
      labels: {app: zmqloader-pool}
    spec:
      containers:
        - name: pool
          image: zmqloader
          imagePullPolicy: IfNotPresent
          command: [zmqloader, serve, "--bind=tcp://0.0.0.0:5555", --workers=16]
          env: [{name: ZMQLOADER_KEY_FILE, value: /secret/key}]
          resources:
            requests: {cpu: "16"}
          readinessProbe:
            tcpSocket: {port: 5555}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: key, mountPath: /secret, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: key, secret: {secretName: zmqloader}}
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: trainer}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: trainer
          image: zmqloader
          imagePullPolicy: IfNotPresent
          command: [torchrun, --standalone, --nproc-per-node=auto, examples/train_ddp.py]
          args: [/data/train.lmdb, "--pool=tcp://pools:5555", --pool-timeout=600]
          env: [{name: ZMQLOADER_KEY_FILE, value: /secret/key}]
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: key, mountPath: /secret, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: key, secret: {secretName: zmqloader}}
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: tmp, emptyDir: {}}
