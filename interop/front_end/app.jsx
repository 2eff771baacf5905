import { useStream } from "@langchain/react";
import { createRoot } from "react-dom/client";

const query = new URLSearchParams(location.search);

function Chat() {
  const stream = useStream({
    apiUrl: query.get("api"),
    assistantId: query.get("graph"),
    threadId: query.get("thread") ?? undefined,
    apiKey: query.get("key") ?? undefined,
  });
  window.stream = stream;
  return (
    <main data-loading={stream.isLoading}>
      {stream.messages.map((message) => (
        <p key={message.id} className={message.type}>{message.text}</p>
      ))}
      {stream.interrupt && <aside>{JSON.stringify(stream.interrupt.value)}</aside>}
      {stream.error && <footer>{stream.error.message}</footer>}
    </main>
  );
}

createRoot(document.querySelector("div")).render(<Chat />);
