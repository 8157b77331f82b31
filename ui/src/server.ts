/** Call the server's endpoints. A static report looks each response up in its own file. */

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { tokenHeader } from "./token";
import type { EncodedArray, Entry, Responses, Run } from "./types";

type Arguments = Record<string, unknown>;

const embedded = document.getElementById("answers")?.textContent;
const stored: [string, Arguments, unknown][] | null = embedded ? JSON.parse(embedded) : null;
export const isReport = stored !== null;

const NOT_IN_REPORT: Record<string, string> = {
  round: "This report holds the updates of some rounds only. Choose another, or open the run with fedloom ui.",
  other: "This view quotes rows or runs the model, and is not in this report. Open the run with fedloom ui.",
};

function keyOf(given: Arguments): string {
  return JSON.stringify(Object.entries(given).sort(([a], [b]) => (a < b ? -1 : 1)));
}

function unlessRefused<T>(response: unknown): T {
  const { refusal } = response as { refusal?: string };
  if (refusal !== undefined) throw new Error(refusal);
  return response as T;
}

async function post<T>(route: string, body: BodyInit): Promise<T> {
  const response = await fetch(`_/${route}`, { method: "POST", headers: tokenHeader(), body }).catch(() => {
    throw new Error("The dashboard's server does not answer. Start it again with fedloom ui; the runs go on.");
  });
  if (response.status >= 500) throw new Error("The dashboard's server failed. Its terminal shows the cause.");
  if (!response.ok) throw new Error(await response.text());
  return unlessRefused(await response.json());
}

export async function callApi<Q extends keyof Responses>(endpoint: Q, all: Arguments = {}): Promise<Responses[Q]> {
  const given = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== undefined && value !== ""));
  if (!stored) return post(endpoint, JSON.stringify(given));
  const { run: _, ...rest } = given;
  const match = stored.find(([name, recorded]) => name === endpoint && keyOf(recorded) === keyOf(rest));
  if (!match) throw new Error(NOT_IN_REPORT[endpoint] ?? NOT_IN_REPORT.other);
  return unlessRefused(match[2]);
}

export function upload(file: File): Promise<{ path: string }> {
  return post(`upload?${new URLSearchParams({ name: file.name })}`, file);
}

export interface Query<T> {
  /** The last response, which stays while the next is fetched. */
  response?: T;
  error?: string;
  isLoading: boolean;
}

// The server runs one model at a time, and requests that wait there would use up the browser's few connections.
const SLOW: (keyof Responses)[] = ["words", "mistakes", "predict", "example_texts", "attention", "vectors"];
let slowQueue: Promise<unknown> = Promise.resolve();

/** Call an endpoint whenever the arguments or `version` change. With null arguments, do not call it. */
export function useQuery<Q extends keyof Responses>(
  endpoint: Q,
  given: Arguments | null,
  { version = "", delay = 0 }: { version?: unknown; delay?: number } = {},
): Query<Responses[Q]> {
  const key = given && JSON.stringify([given, version]);
  const [last, setLast] = useState<{ key?: string; response?: Responses[Q]; error?: string }>({});
  useLayoutEffect(() => {
    if (!key) return;
    let isWanted = true;
    const send = () =>
      isWanted &&
      callApi(endpoint, JSON.parse(key)[0]).then(
        (response) => isWanted && setLast({ key, response }),
        (error: Error) => isWanted && setLast({ key, error: error.message }),
      );
    const start = () => {
      if (SLOW.includes(endpoint)) slowQueue = slowQueue.then<unknown>(send);
      else send();
    };
    const timer = delay ? setTimeout(start, delay) : void start();
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [endpoint, key, delay]);
  if (!key) return { isLoading: false };
  return { response: last.response, error: last.key === key ? last.error : undefined, isLoading: last.key !== key };
}

/** Fetch runs as they change. One request is in flight at a time, so a run that outpaces its page is still drawn. */
export function useOpenRuns(entries: Entry[]): Query<Run[]> {
  const open = entries.filter(({ stamp }) => stamp);
  const names = JSON.stringify(open.map(({ name }) => name));
  const state = JSON.stringify(open.map(({ name, stamp, status }) => [name, stamp, status]));
  const [last, setLast] = useState<{ names?: string; state?: string; response?: Run[]; error?: string }>({});
  const isInFlight = useRef(false);
  useEffect(() => {
    if (isInFlight.current || last.state === state) return;
    isInFlight.current = true;
    const keep = (outcome: typeof last) => {
      isInFlight.current = false;
      setLast({ names, state, ...outcome });
    };
    Promise.all((JSON.parse(names) as string[]).map((run) => callApi("run", { run }))).then(
      (response) => keep({ response }),
      (error: Error) => keep({ error: error.message }),
    );
  }, [names, state, last]);
  return last.names === names ? { ...last, isLoading: false } : { isLoading: true };
}

/** Return a reader of an encoded array, by row and column. Outside the array it gives NaN. */
export function decodeArray(encoded: EncodedArray, columns: number): (row: number, column: number) => number {
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const values = new Float32Array(bytes.buffer);
  return (row, column) => values[row * columns + column] ?? Number.NaN;
}
