"""The HTTP APIs of OpenAI, Anthropic and llama-server.

Each API has a subclass of `GenerateRequest`, which validates the body and writes the response.
"""
