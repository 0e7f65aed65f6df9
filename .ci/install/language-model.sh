. "$(dirname "$0")/../tools.sh"

install_python_environment language-model torch==2.16.0 'transformers[serving]' requests
# The client raises OverflowError if it inherits a timeout of more than 24 days.
export HF_HUB_ETAG_TIMEOUT=900
"$TOOLS/language-model/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct \
  --include '*.json' --include '*.txt' --include 'model.safetensors' --quiet >/dev/null
