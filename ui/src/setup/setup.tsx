/** A new run or a fork: the form, the preview of its deal, and the command that it makes. */

import { useState } from "preact/hooks";
import { link } from "../address";
import { Await, Card, Command, Problem } from "../parts";
import { ask, useAnswer } from "../server";
import type { Answers, Entry, Run, Values } from "../types";
import { Fields } from "./fields";
import { Files } from "./files";
import { Preview, Shares } from "./preview";

const COMMON = ["task", "model", "text", "label", "clients", "partition", "algorithm", "rounds", "lr", "batch_size"];
COMMON.push("epochs", "tune", "exclude", "baselines");
const ELSEWHERE = ["fork", "fork_round"];
/** The sections of the schema that decide the deal. */
const DEALING = ["Reading a file", "Clients and hold-outs"];

interface Props {
  runs: Entry[];
  address: URLSearchParams;
  refresh: () => Promise<void>;
}

function forked(parent: Run, without: string | null): Values {
  const { fork: _, fork_round: __, ...values } = parent.values;
  const canGoOn = parent.best_round !== null && !parent.privacy?.budget;
  const exclude = [values.exclude, without].filter(Boolean).join(",");
  return { ...values, exclude, ...(canGoOn && { fork: parent.run, fork_round: "best", baselines: false }) };
}

export function SetupPage({ runs, address, refresh }: Props) {
  const [source] = useState(() => runs.find(({ name }) => name === address.get("from")));
  const form = useAnswer("form", {});
  const parent = useAnswer("run", source?.stamp ? { run: source.name } : null);
  const page = (schema: Answers["form"], run?: Run) => (
    <Form
      {...{ schema, refresh, parent: run }}
      start={run ? forked(run, address.get("without")) : (source?.values ?? {})}
      startName={source && !run ? source.name : ""}
    />
  );
  return (
    <>
      <header class="heading">
        <h1>{source?.stamp ? `Fork ${source.name}` : "New run"}</h1>
      </header>
      <Await asked={form} doing="Loading the form">
        {(schema) =>
          source?.stamp ? (
            <Await asked={parent} doing="Reading the run">
              {(run) => page(schema, run)}
            </Await>
          ) : (
            page(schema)
          )
        }
      </Await>
    </>
  );
}

interface FormProps {
  schema: Answers["form"];
  parent?: Run;
  start: Values;
  startName: string;
  refresh: () => Promise<void>;
}

function Origin({ parent, values, change }: { parent: Run; values: Values; change: (changes: Values) => void }) {
  const origins: [string, string][] = [
    ["best", `Its best round, ${parent.best_round}`],
    ["last", `Its last round, ${parent.rounds.length - 1}`],
    ["", "The pretrained model"],
  ];
  return (
    <Card
      title="Start from"
      hint="A round's weights keep what every client taught them, even one that you now exclude."
    >
      <div class="checks">
        {origins.slice(parent.rounds.length ? 0 : 2).map(([round, title]) => (
          <label key={round}>
            <input
              type="radio"
              name="origin"
              checked={(values.fork_round ?? "") === round}
              onChange={() =>
                change({ fork: round && parent.run, fork_round: round, baselines: !round && !!parent.values.baselines })
              }
            />{" "}
            {title}
          </label>
        ))}
      </div>
    </Card>
  );
}

function Form({ schema, parent, start, startName, refresh }: FormProps) {
  const [values, setValues] = useState(start);
  const [name, setName] = useState(startName);
  const [attempt, setAttempt] = useState<{ isBusy?: boolean; error?: string }>({});
  const change = (changes: Values) => {
    setValues((old) => ({ ...old, ...changes }));
    setAttempt({});
  };
  const data = [values.data || []].flat() as string[];
  const dealing = schema.fields.filter(({ section }) => DEALING.includes(section)).map(({ key }) => key);
  const dealt = Object.fromEntries(["data", ...dealing].flatMap((key) => (values[key] ? [[key, values[key]]] : [])));
  const preview = useAnswer("preview", data.length ? { values: dealt } : null, { delay: 250 });
  const command = useAnswer("command", data.length ? { values, name } : null, { delay: 150 });
  const begin = async () => {
    setAttempt({ isBusy: true });
    try {
      const { run } = await ask("start", { values, name });
      await refresh();
      location.hash = link({ run });
    } catch (error) {
      setAttempt({ error: (error as Error).message });
    }
  };
  const rest = schema.fields.filter(({ key }) => !COMMON.includes(key) && !ELSEWHERE.includes(key));
  const error = attempt.error ?? command.error;
  return (
    <div class="setup">
      <div>
        {parent && <Origin {...{ parent, values, change }} />}
        <Files
          known={schema.files}
          limit={schema.upload_limit}
          chosen={data}
          onChange={(files) => change({ data: files })}
        />
        <Card title="Settings" hint="Whatever you leave empty is inferred, or takes its default.">
          <Fields
            fields={COMMON.flatMap((key) => schema.fields.filter((each) => each.key === key))}
            {...{ values, change }}
          />
          {[...new Set(rest.map(({ section }) => section))].map((section) => {
            const fields = rest.filter((each) => each.section === section);
            const given = fields.filter(({ key }) => values[key] && String(values[key])).length;
            return (
              <details key={section}>
                <summary>
                  {section} {given > 0 && <span class="badge">{given} set</span>}
                </summary>
                <Fields {...{ fields, values, change }} />
              </details>
            );
          })}
        </Card>
      </div>
      <div>
        <Card title="Start" hint="It trains in a process of its own, which goes on if you close this page.">
          <div class="row start">
            <input
              aria-label="Name of the run"
              placeholder="Name (optional)"
              value={name}
              onInput={(event) => setName(event.currentTarget.value)}
            />
            <button type="button" class="primary" disabled={!data.length || attempt.isBusy} onClick={begin}>
              Start the run
            </button>
          </div>
          {error ? <Problem>{error}</Problem> : command.answer && <Command text={command.answer.command} />}
        </Card>
        <Preview asked={preview} hasData={data.length > 0} />
        {data.length === 1 && !values.client_column && <Shares deal={preview.answer} {...{ values, change }} />}
      </div>
    </div>
  );
}
