apiVersion: v2
name: fitserve
description: An OpenAI-compatible server for GGUF models that fits them to your memory and survives running out of it
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
