/** Asking the server; or, in a report, looking the answer up in the file. */

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { tokenHeader } from "./token";
import type { Answers, Entry, Packed, Run } from "./types";

type Arguments = Record<string, unknown>;

const written = document.getElementById("answers")?.textContent;
const stored: [string, Arguments, unknown][] | null = written ? JSON.parse(written) : null;
export const isReport = stored !== null;

const NOT_IN_REPORT: Record<string, string> = {
  round: "This report holds the updates of some rounds only. Choose another, or open the run with fedloom ui.",
  other: "This view quotes rows or runs the model, and is not in this report. Open the run with fedloom ui.",
};

function keyOf(given: Arguments): string {
  return JSON.stringify(Object.entries(given).sort(([a], [b]) => (a < b ? -1 : 1)));
}

function accepted<T>(answer: unknown): T {
  const { refusal } = answer as { refusal?: string };
  if (refusal !== undefined) throw new Error(refusal);
  return answer as T;
}

async function post<T>(route: string, body: BodyInit): Promise<T> {
  const response = await fetch(`_/${route}`, { method: "POST", headers: tokenHeader(), body }).catch(() => {
    throw new Error("The dashboard's server does not answer. Start it again with fedloom ui; the runs go on.");
  });
  if (response.status >= 500) throw new Error("The dashboard's server failed. Its terminal shows the cause.");
  if (!response.ok) throw new Error(await response.text());
  return accepted(await response.json());
}

export async function ask<Q extends keyof Answers>(question: Q, all: Arguments = {}): Promise<Answers[Q]> {
  const given = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== undefined && value !== ""));
  if (!stored) return post(question, JSON.stringify(given));
  const { run: _, ...rest } = given;
  const found = stored.find(([name, own]) => name === question && keyOf(own) === keyOf(rest));
  if (!found) throw new Error(NOT_IN_REPORT[question] ?? NOT_IN_REPORT.other);
  return accepted(found[2]);
}

export function upload(file: File): Promise<{ path: string }> {
  return post(`upload?${new URLSearchParams({ name: file.name })}`, file);
}

export interface Asked<T> {
  /** The last answer, which stays while the next is fetched. */
  answer?: T;
  error?: string;
  isLoading: boolean;
}

// The server runs one model at a time, and requests that wait there would use up the browser's few connections.
const SLOW: (keyof Answers)[] = ["words", "mistakes", "predict", "opening", "attention", "vectors"];
let slowQueue: Promise<unknown> = Promise.resolve();

/** Ask again whenever the arguments or `version` change. With null arguments, do not ask. */
export function useAnswer<Q extends keyof Answers>(
  question: Q,
  given: Arguments | null,
  { version = "", delay = 0 }: { version?: unknown; delay?: number } = {},
): Asked<Answers[Q]> {
  const key = given && JSON.stringify([given, version]);
  const [last, setLast] = useState<{ key?: string; answer?: Answers[Q]; error?: string }>({});
  useLayoutEffect(() => {
    if (!key) return;
    let isWanted = true;
    const send = () =>
      isWanted &&
      ask(question, JSON.parse(key)[0]).then(
        (answer) => isWanted && setLast({ key, answer }),
        (error: Error) => isWanted && setLast({ key, error: error.message }),
      );
    const start = () => {
      if (SLOW.includes(question)) slowQueue = slowQueue.then<unknown>(send);
      else send();
    };
    const timer = delay ? setTimeout(start, delay) : void start();
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [question, key, delay]);
  if (!key) return { isLoading: false };
  return { answer: last.answer, error: last.key === key ? last.error : undefined, isLoading: last.key !== key };
}

/** Runs as they change. One request is out at a time, so a run that is quicker than its page still gets drawn. */
export function useOpenRuns(entries: Entry[]): Asked<Run[]> {
  const open = entries.filter(({ stamp }) => stamp);
  const names = JSON.stringify(open.map(({ name }) => name));
  const state = JSON.stringify(open.map(({ name, stamp, status }) => [name, stamp, status]));
  const [last, setLast] = useState<{ names?: string; state?: string; answer?: Run[]; error?: string }>({});
  const isOut = useRef(false);
  useEffect(() => {
    if (isOut.current || last.state === state) return;
    isOut.current = true;
    const keep = (found: typeof last) => {
      isOut.current = false;
      setLast({ names, state, ...found });
    };
    Promise.all((JSON.parse(names) as string[]).map((run) => ask("run", { run }))).then(
      (answer) => keep({ answer }),
      (error: Error) => keep({ error: error.message }),
    );
  }, [names, state, last]);
  return last.names === names ? { ...last, isLoading: false } : { isLoading: true };
}

/** A reader of a packed array, by row and column. Outside the array it gives NaN. */
export function unpack(packed: Packed, columns: number): (row: number, column: number) => number {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const values = new Float32Array(bytes.buffer);
  return (row, column) => values[row * columns + column] ?? Number.NaN;
}
