// What the server sends.

export interface ProposedCall {
  name: string;
  args: any;
  allowed_decisions: string[];
}

export interface Run {
  run_id: string;
  graph_id: string;
  status: string;
  created_at: string;
  started_at: string | null;
  updated_at: string;
  activity: string | null;
  error: string | null;
  question: { id: string; value: any } | null;
  question_text: string | null;
  approval: { calls: ProposedCall[] } | null;
  for_supervisor: boolean;
}

export interface ListedRun extends Run {
  messages: { start: number; end: number } | null;
  notes: number;
  /** It is only shown as cancelled because a steer took over its work. */
  goes_on: boolean;
}

export interface Summary {
  thread_id: string;
  parent_thread_id: string | null;
  subagent_name: string | null;
  owner: string | null;
  description: string;
  created_at: string;
  message_count: number;
  standby: boolean;
  usage: { total_tokens: number };
  run: Run | null;
}

export interface Message {
  type: string;
  content: string | any[];
  name: string | null;
  status?: string;
  tool_calls?: { name: string; args: unknown }[];
  response_metadata?: Record<string, any>;
}

export interface MessagePage {
  messages: Message[];
  draft: string | null;
  queued: string[];
  queued_runs: string[];
}

export interface ResultFile {
  name: string;
  size: number;
}

export interface Result {
  data?: unknown;
  files?: ResultFile[];
}
