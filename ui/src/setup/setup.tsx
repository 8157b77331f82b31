/** A new run or a fork: the form, the preview of its partition, and the command that it makes. */

import { useState } from "preact/hooks";
import { link } from "../address";
import { Await, Card, Command, Problem } from "../parts";
import { callApi, useQuery } from "../server";
import type { Entry, Responses, Run, Values } from "../types";
import { Fields } from "./fields";
import { Files } from "./files";
import { Preview, Shares } from "./preview";

const COMMON = ["task", "model", "text", "label", "clients", "partition", "algorithm", "rounds", "lr", "batch_size"];
COMMON.push("epochs", "tune", "exclude", "baselines");
const SET_BY_ORIGIN = ["fork", "fork_round"];

interface Props {
  runs: Entry[];
  address: URLSearchParams;
  refresh: () => Promise<void>;
}

function forked(parent: Run, without: string | null): Values {
  const { fork: _, fork_round: __, ...values } = parent.values;
  const canFork = parent.best_round !== null && !parent.privacy?.budget;
  const exclude = [values.exclude, without].filter(Boolean).join(",");
  return { ...values, exclude, ...(canFork && { fork: parent.run, fork_round: "best", baselines: false }) };
}

export function SetupPage({ runs, address, refresh }: Props) {
  const [source] = useState(() => runs.find(({ name }) => name === address.get("from")));
  const form = useQuery("form", {});
  const parent = useQuery("run", source?.stamp ? { run: source.name } : null);
  const page = (schema: Responses["form"], run?: Run) => (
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
      <Await query={form} loadingText="Loading the form">
        {(schema) =>
          source?.stamp ? (
            <Await query={parent} loadingText="Reading the run">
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
  schema: Responses["form"];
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
  const partitionKeys = schema.fields.filter((field) => field.affects_partition).map(({ key }) => key);
  const partitionValues = Object.fromEntries(
    ["data", ...partitionKeys].flatMap((key) => (values[key] ? [[key, values[key]]] : [])),
  );
  const preview = useQuery("preview", data.length ? { values: partitionValues } : null, { delay: 250 });
  const command = useQuery("command", data.length ? { values, name } : null, { delay: 150 });
  const begin = async () => {
    setAttempt({ isBusy: true });
    try {
      const { run } = await callApi("start", { values, name });
      await refresh();
      location.hash = link({ run });
    } catch (error) {
      setAttempt({ error: (error as Error).message });
    }
  };
  const rest = schema.fields.filter(({ key }) => !COMMON.includes(key) && !SET_BY_ORIGIN.includes(key));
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
          {error ? <Problem>{error}</Problem> : command.response && <Command text={command.response.command} />}
        </Card>
        <Preview query={preview} hasData={data.length > 0} />
        {data.length === 1 && !values.client_column && <Shares preview={preview.response} {...{ values, change }} />}
      </div>
    </div>
  );
}
