"""Makes GGUF files: conversion from safetensors, and quantization."""
