// OpenAI's Node SDK. Does the job that its argument names, and prints the result as JSON.
import OpenAI from "openai";

const client = new OpenAI({ maxRetries: 0 });
const common = { model: process.env.MODEL, temperature: 0 };
const chat = { ...common, max_completion_tokens: 64 };
const responses = { ...common, max_output_tokens: 64 };

const CAPITAL = "What is the capital of France?";
const WEATHER = "What is the weather in Paris?";
const user = (content) => [{ role: "user", content }];

const weatherTool = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const calls = [];

function getWeather(args) {
  calls.push([weatherTool.name, args]);
  return `It is 17 degrees in ${args.city}.`;
}

const jobs = {
  async chatStream() {
    const pieces = [];
    const reply = await client.chat.completions
      .stream({ ...chat, messages: user(CAPITAL), stream_options: { include_usage: true } })
      .on("content", (piece) => pieces.push(piece))
      .finalChatCompletion();
    return { pieces, text: reply.choices[0].message.content, tokens: reply.usage.completion_tokens };
  },

  async chatTool() {
    const tool = { ...weatherTool, function: getWeather, parse: JSON.parse };
    const runner = client.chat.completions.runTools({
      ...chat,
      stream: true,
      messages: user(WEATHER),
      tools: [{ type: "function", function: tool }],
    });
    return { text: await runner.finalContent(), calls };
  },

  async responsesStream() {
    const pieces = [];
    const reply = await client.responses
      .stream({ ...responses, input: CAPITAL })
      .on("response.output_text.delta", (event) => pieces.push(event.delta))
      .finalResponse();
    return { pieces, text: reply.output_text, tokens: reply.usage.output_tokens };
  },

  async responsesTool() {
    const options = { ...responses, tools: [{ type: "function", ...weatherTool }] };
    const request = await client.responses.stream({ ...options, input: WEATHER }).finalResponse();
    const input = request.output
      .filter((item) => item.type === "function_call")
      .map((call) => ({
        type: "function_call_output",
        call_id: call.call_id,
        output: getWeather(JSON.parse(call.arguments)),
      }));
    const reply = await client.responses.create({ ...options, input, previous_response_id: request.id });
    return { text: reply.output_text, calls };
  },
};

console.log(JSON.stringify(await jobs[process.argv[2]]()));
