// The Vercel AI SDK. Runs after the setup code in docs/frameworks.md, and writes its counts to the path in the last argument.
import { writeFileSync } from "node:fs";
import { trace } from "@opentelemetry/api";
import { generateText, simulateReadableStream, stepCountIs, streamText, tool } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { z } from "zod";

const PRIVATE = "confidential-words";
const PROMPT = `Plan ${PRIVATE} with sk-proj-${"a1B2".repeat(10)}`;
const [SAY, FAIL] = ["say", "fail"];
const COUNTS = ["model_calls", "tool_calls", "tool_errors", "input_tokens", "output_tokens", "cached", "reasoning"];
let steps, counts;

function addCounts(amounts) {
  for (const [name, amount] of Object.entries(amounts)) counts[name] += amount;
}

async function popStep() {
  const { traceId } = trace.getActiveSpan().spanContext();
  if (!counts.traces.includes(traceId)) counts.traces.push(traceId);
  // Spans start on whole milliseconds here, and no real model answers within one.
  await new Promise((resolve) => setTimeout(resolve, 3));
  const step = steps.shift();
  const callNumber = ++counts.model_calls;
  if (step === FAIL) throw new Error("the model is down");
  const [input, output] = [100 * callNumber + 1, 10 * callNumber + 3];
  addCounts({ input_tokens: input, output_tokens: output, cached: 20 });
  const calls = (step === SAY ? [] : step).map((toolName, index) => ({
    type: "tool-call",
    toolCallId: `call-${callNumber}-${index}`,
    toolName,
    input: JSON.stringify({ city: PRIVATE }),
  }));
  return {
    calls,
    finishReason: { unified: calls.length ? "tool-calls" : "stop" },
    usage: { inputTokens: { total: input, noCache: input - 20, cacheRead: 20 }, outputTokens: { total: output } },
  };
}

const model = new MockLanguageModelV4({
  provider: "openai.chat",
  modelId: "gpt-4o",
  async doGenerate() {
    const { calls, ...result } = await popStep();
    return { content: [{ type: "text", text: PRIVATE }, ...calls], warnings: [], ...result };
  },
  async doStream() {
    const { calls, ...result } = await popStep();
    const text = [{ type: "text-start", id: "1" }, { type: "text-delta", id: "1", delta: PRIVATE }, { type: "text-end", id: "1" }];
    return { stream: simulateReadableStream({ chunks: [...text, ...calls, { type: "finish", ...result }] }) };
  },
});

function createTool(run) {
  const execute = (input) => {
    addCounts({ tool_calls: 1 });
    return run(input);
  };
  return tool({ inputSchema: z.object({ city: z.string() }), execute });
}

const tools = {
  get_weather: createTool(({ city }) => ({ city, error: null })),
  search_flights: createTool(() => {
    addCounts({ tool_errors: 1 });
    throw new Error("the tool failed");
  }),
  ask_booker: createTool(async () => (await generateText(getOptions("booker"))).text),
};

function getOptions(functionId) {
  return { model, tools, prompt: PROMPT, maxRetries: 0, stopWhen: stepCountIs(10), telemetry: { functionId } };
}

async function runScript(...script) {
  steps = script;
  await generateText(getOptions("planner")).catch(() => (counts.outcome = "error"));
}

async function runStream(...script) {
  steps = script;
  await streamText({ ...getOptions("planner"), onError: () => (counts.outcome = "error") }).consumeStream();
}

const runDelegation = () => runScript(["get_weather", "search_flights"], ["ask_booker"], ["get_weather"], SAY, SAY);
const scenarios = {
  delegation: runDelegation,
  streaming: () => runStream(["get_weather", "search_flights"], SAY),
  delegate_failure: async () => {
    await runScript(["ask_booker"], FAIL, SAY);
    addCounts({ tool_errors: 1 });
  },
  model_failure: () => runScript(["get_weather"], FAIL),
  stream_failure: () => runStream(["get_weather"], FAIL),
  under_http_span: () => trace.getTracer("web").startActiveSpan("POST /chat", (span) => runDelegation().finally(() => span.end())),
};

const results = {};
for (const [name, scenario] of Object.entries(scenarios)) {
  counts = { ...Object.fromEntries(COUNTS.map((name) => [name, 0])), traces: [], outcome: "ok" };
  await scenario();
  if (steps.length) throw new Error(`${name} left ${steps}`);
  results[name] = counts;
}
await sdk.shutdown();
writeFileSync(process.argv.at(-1), JSON.stringify(results));
