. "$(dirname "$0")/../tools.sh"

# install_node_environment NAME PACKAGE...
install_node_environment() {
  local directory=$TOOLS/$1
  shift
  [ "$(cat "$directory/.installed" 2>/dev/null)" = "$*" ] && return
  npm install --prefix "$directory" --ignore-scripts --no-audit --no-fund --no-package-lock --loglevel=error "$@"
  echo "$*" >"$directory/.installed"
}

# The OpenInference instrumentors declare Python <3.15 but run on it, and a benchmark needs one interpreter on both sides.
install_python_environment google-adk --ignore-requires-python google-adk==2.17.1 \
  openinference-instrumentation-google-adk==1.1.2 opentelemetry-exporter-otlp==1.45.2
install_python_environment google-adk-1 google-adk==1.40.0 opentelemetry-exporter-otlp==1.45.2
install_python_environment pydantic-ai pydantic-ai-slim==2.85.0 opentelemetry-exporter-otlp==1.46.2
install_python_environment openai-agents --ignore-requires-python openai-agents==0.30.0 \
  openinference-instrumentation-openai-agents==2.6.0 opentelemetry-exporter-otlp==1.46.2
# ADK-TS loads langfuse, its optional peer, whether or not it is used.
install_node_environment adk-ts @iqai/adk@0.5.9 langfuse@3 zod@4
install_python_environment langgraph --ignore-requires-python langgraph==1.3.7 langchain==1.7.2 \
  openinference-instrumentation-langchain==0.1.94 opentelemetry-exporter-otlp==1.46.2
install_node_environment vercel-ai ai@7.1.27 @ai-sdk/otel@1.0.211 zod@4 @opentelemetry/sdk-node@0.303.0 \
  @opentelemetry/exporter-trace-otlp-http@0.303.0
