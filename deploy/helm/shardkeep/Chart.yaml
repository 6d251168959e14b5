apiVersion: v2
name: shardkeep
description: Checkpoint storage for distributed training
type: application
version: 0.1.0
appVersion: 0.1.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
