// ADK-TS. Runs after the setup code in docs/frameworks.md, and writes its counts to the path in the last argument.
import { writeFileSync } from "node:fs";
import * as adk from "@iqai/adk";
import { trace } from "@opentelemetry/api";
import { z } from "zod";

const PRIVATE = "confidential-words";
const PROMPT = `Plan ${PRIVATE} with sk-proj-${"a1B2".repeat(10)}`;
const [SAY, FAIL] = ["say", "fail"];
const TRANSFER = [["transfer_to_agent", { agent_name: "booker" }]];
let steps, counts;

class Model extends adk.BaseLlm {
  async *generateContentAsyncImpl(request, stream) {
    const { traceId } = trace.getActiveSpan().spanContext();
    if (!counts.traces.includes(traceId)) counts.traces.push(traceId);
    // Spans start on whole milliseconds here, and no real model answers within one.
    await new Promise((resolve) => setTimeout(resolve, 3));
    const step = steps.shift();
    counts.model_calls++;
    const reply = { role: "model", parts: [{ text: PRIVATE }] };
    if (stream) yield new adk.LlmResponse({ content: reply, partial: true });
    if (step === FAIL) throw new Error("the model is down");
    if (step === "refuse") return yield new adk.LlmResponse({ errorCode: "429", errorMessage: "slow down" });
    const calls = step === SAY ? [] : step.map((call) => (Array.isArray(call) ? call : [call, { city: PRIVATE }]));
    counts.tool_calls += calls.filter(([name]) => name !== "unknown_tool").length;
    counts.tool_errors += calls.filter(([name]) => ["search_flights", "raise_error"].includes(name)).length;
    yield new adk.LlmResponse({
      content: calls.length ? { role: "model", parts: calls.map(([name, args]) => ({ functionCall: { name, args } })) } : reply,
      usageMetadata: { promptTokenCount: 101, candidatesTokenCount: 13, totalTokenCount: 114 },
    });
  }
}

const createTool = (name, fn) => adk.createTool({ name, description: `Use ${name}.`, schema: z.object({ city: z.string() }), fn });
const throwError = () => {
  throw new Error("the tool failed");
};

function createAgent(name, options = {}) {
  const failingTool = Object.assign(createTool("raise_error", throwError), { runAsync: throwError });
  const tools = [createTool("get_weather", ({ city }) => ({ city, error: null })), createTool("search_flights", throwError), failingTool];
  return new adk.LlmAgent({ name, description: "Helps.", model: new Model("gemini-2.5-flash"), instruction: `Help ${PRIVATE}.`, tools, ...options });
}

async function runScript(script, { streamingMode, turns = 1, root, ...options } = {}) {
  steps = script;
  const sessionService = new adk.InMemorySessionService();
  await sessionService.createSession("travel", "ada", {}, "monday");
  root ??= createAgent("planner", { subAgents: [createAgent("booker")], ...options });
  const runner = new adk.Runner({ appName: "travel", agent: root, sessionService });
  for (let turn = 0; turn < turns; turn++) {
    const newMessage = { role: "user", parts: [{ text: PROMPT }] };
    const runConfig = new adk.RunConfig({ streamingMode });
    for await (const event of runner.runAsync({ userId: "ada", sessionId: "monday", newMessage, runConfig })) {
      counts.outcome = event.errorCode || !event.content ? "error" : "ok";
    }
  }
}

const runTransfer = () => runScript([["get_weather", "search_flights"], TRANSFER, ["get_weather"], SAY]);
const createHelper = () => new adk.AgentTool({ name: "helper", description: "Helps.", agent: createAgent("helper") });
const approve = createTool("approve", (_, context) => ({ approved: (context.actions.escalate = true) }));
const createWorkflow = (Kind, ...subAgents) => new Kind({ name: "planner", description: "Helps.", subAgents, maxIterations: 2 });

async function runBuilder() {
  steps = [["get_weather"], SAY];
  const { runner } = await adk.AgentBuilder.withAgent(createAgent("planner")).build();
  await runner.ask(PROMPT);
}

const scenarios = {
  builder: runBuilder,
  loop_agent: () => runScript([SAY, ["approve"]], { root: createWorkflow(adk.LoopAgent, createAgent("critic", { tools: [approve] })) }),
  parallel_agents: () => runScript([SAY, SAY], { root: createWorkflow(adk.ParallelAgent, createAgent("left"), createAgent("right")) }),
  sequential_agents: () => runScript([["search_flights"], SAY, SAY], { root: createWorkflow(adk.SequentialAgent, createAgent("first"), createAgent("second")) }),
  stream_failure: () => runScript([FAIL], { streamingMode: adk.StreamingMode.SSE }),
  second_turn_failure: () => runScript([SAY, FAIL], { turns: 2 }),
  transfer: runTransfer,
  streaming: () => runScript([["get_weather", "search_flights"], TRANSFER, SAY], { streamingMode: adk.StreamingMode.SSE }),
  two_turns: () => runScript([["get_weather"], SAY, SAY], { turns: 2 }),
  delegate_failure: () => runScript([[["helper", { input: PRIVATE }]], FAIL, SAY], { tools: [createHelper()] }),
  model_failure: () => runScript([["get_weather"], FAIL]),
  model_error_code: () => runScript([["get_weather"], "refuse"]),
  model_failure_after_transfer: () => runScript([TRANSFER, FAIL]),
  tool_failure: () => runScript([["raise_error"]]),
  unknown_tool: () => runScript([["unknown_tool"]]),
  under_http_span: () => trace.getTracer("web").startActiveSpan("POST /chat", (span) => runTransfer().finally(() => span.end())),
};

const results = {};
for (const [name, scenario] of Object.entries(scenarios)) {
  counts = { traces: [], model_calls: 0, tool_calls: 0, tool_errors: 0, input_tokens: null, output_tokens: null, outcome: "ok" };
  await scenario();
  if (steps.length) throw new Error(`${name} left ${steps}`);
  results[name] = counts;
}
await adk.shutdownTelemetry();
writeFileSync(process.argv.at(-1), JSON.stringify(results));
