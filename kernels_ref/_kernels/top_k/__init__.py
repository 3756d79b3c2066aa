"""SGLang's top-k selection, the second step of DeepSeek's sparse attention."""
