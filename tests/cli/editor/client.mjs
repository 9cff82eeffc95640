// A client on the official TypeScript SDK. Its arguments are the agent's command line.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { Readable, Writable } from "node:stream";
import * as acp from "@agentclientprotocol/sdk";

const [program, ...args] = process.argv.slice(2);
const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
const stream = acp.ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout));
const { agent, client } = acp.methods;
const seen = { asked: [], updates: [], stops: [] };
let onOutput = () => {};

await acp
  .client({ name: "test" })
  .onRequest(client.session.requestPermission, ({ params }) => {
    seen.asked.push(params.toolCall.title);
    const { optionId } = params.options.find((option) => option.kind === "allow_once");
    return { outcome: { outcome: "selected", optionId } };
  })
  .onNotification(client.session.update, ({ params: { update } }) => {
    seen.updates.push(update);
    if (update.sessionUpdate === "tool_call_update" && update.content && !update.status) onOutput();
  })
  .connectWith(stream, async (peer) => {
    await peer.request(agent.initialize, { protocolVersion: acp.PROTOCOL_VERSION });
    const place = { cwd: process.cwd(), mcpServers: [] };
    const { sessionId } = await peer.request(agent.session.new, place);
    const say = async (text) => {
      const prompt = [{ type: "text", text }];
      seen.stops.push((await peer.request(agent.session.prompt, { sessionId, prompt })).stopReason);
    };
    await peer.request(agent.session.setMode, { sessionId, modeId: "ask" });
    await say("Add a file.");
    onOutput = () => peer.notify(agent.session.cancel, { sessionId });
    await say("Wait.");
    seen.preview = await peer.request("_refold/rollback", { sessionId, to: "start", dryRun: true });
  });

child.stdin.end();
[seen.exitCode] = await once(child, "exit");
console.log(JSON.stringify(seen));
