/** A run's page: its heading and actions, the choice of client and round, and the views by tab. */

import { useRef, useState } from "preact/hooks";
import { link, within } from "./address";
import { AttentionViews } from "./attention/attention";
import { Controls } from "./controls";
import { download } from "./download";
import { counted, fileName } from "./format";
import { Await, Badge, Command, ErrorBoundary, Problem } from "./parts";
import { type RunSelection, useSelection } from "./selection";
import { callApi, isReport, useOpenRuns } from "./server";
import type { Entry, Run } from "./types";
import { ClientTable } from "./views/clients";
import { CostViews } from "./views/costs";
import { Curves } from "./views/curves";
import { DataViews } from "./views/data";
import { Mistakes } from "./views/mistakes";
import { TryModel } from "./views/predict";
import { Settings } from "./views/settings";
import { Sites } from "./views/sites";
import { Summary } from "./views/summary";
import { UpdateViews } from "./views/updates";

const TABS: [string, string, ((props: { selection: RunSelection }) => preact.ComponentChildren)[]][] = [
  ["overview", "Overview", [Summary, Sites, Curves, ClientTable]],
  ["updates", "Updates", [UpdateViews]],
  ["data", "Data", [DataViews]],
  ["attention", "Attention", [AttentionViews]],
  ["predictions", "Predictions", [TryModel, Mistakes]],
  ["costs", "Costs and gains", [CostViews]],
  ["settings", "Settings", [Settings]],
];

interface Props {
  entry: Entry;
  runs: Entry[];
  address: URLSearchParams;
  refresh: () => Promise<void>;
}

export function RunPage({ entry, runs, address, refresh }: Props) {
  const query = useOpenRuns([entry]);
  const run = query.response?.[0];
  const isGoing = entry.status === "starting" || entry.status === "running";
  return (
    <>
      <header class="heading">
        <div>
          <h1>
            {entry.name} <Badge kind={entry.status} />
          </h1>
          {run && (
            <p class="hint">
              {[run.task, fileName(run.model), run.algorithm, counted(run.clients.length, "client")].join(" · ")}
            </p>
          )}
        </div>
        {!isReport && <Actions {...{ entry, runs, run, refresh }} />}
      </header>
      {entry.error && <Problem>{entry.error}</Problem>}
      {isGoing && entry.log && entry.stamp && <p class="hint latest">{entry.log.at(-1) ?? "Loading the libraries…"}</p>}
      {entry.stamp ? (
        <Await query={query} loadingText="Reading the run">
          {() => run && <Views run={run} address={address} />}
        </Await>
      ) : (
        entry.log && (
          <Command text={entry.log.join("\n") || (isGoing ? "Loading the libraries…" : "It wrote nothing.")} />
        )
      )}
    </>
  );
}

function Actions({ entry, runs, run, refresh }: Omit<Props, "address"> & { run?: Run }) {
  const [error, setError] = useState("");
  const rounds = useRef<HTMLInputElement>(null);
  const { name, status } = entry;
  const act = (label: string, action: () => Promise<unknown>) => (
    <button
      type="button"
      onClick={() => {
        setError("");
        action().then(refresh, (failure: Error) => setError(failure.message));
      }}
    >
      {label}
    </button>
  );
  const saveReport = async () => {
    download(
      `${fileName(name)}.html`,
      new Blob([(await callApi("report", { run: name })).page], { type: "text/html" }),
    );
  };
  const folder = run?.run.slice(0, -name.length);
  const parent = runs.find((each) => `${folder}${each.name}` === run?.settings.fork);
  return (
    <div class="actions">
      {error && <Problem>{error}</Problem>}
      {entry.can_stop && status !== "finished" && act("Stop", () => callApi("stop", { run: name }))}
      {["interrupted", "failed"].includes(status) && act("Resume", () => callApi("resume", { run: name }))}
      {status === "finished" && !!run?.planned_rounds && run.has_checkpoints && !run.site && (
        <span class="joined">
          {act("Go on to round", () => callApi("resume", { run: name, rounds: rounds.current?.value }))}
          <input
            key={run.planned_rounds}
            ref={rounds}
            type="number"
            aria-label="Rounds in all"
            min={run.planned_rounds + 1}
            defaultValue={2 * run.planned_rounds}
          />
        </span>
      )}
      {parent && (
        <a class="button" href={link({ page: "compare", runs: [parent.name, name] })}>
          Compare with its parent
        </a>
      )}
      {(run ? !run.sites && !run.site : status === "refused") && (
        <a class="button" href={link({ page: "new", from: name })}>
          {run ? "Fork" : "Change the settings"}
        </a>
      )}
      {entry.error &&
        status !== "damaged" &&
        act("Dismiss", async () => {
          await callApi("forget", { run: name });
          await refresh();
          if (status === "refused") location.hash = "";
        })}
      {run && act("Save a report", saveReport)}
    </div>
  );
}

function Views({ run, address }: { run: Run; address: URLSearchParams }) {
  const selection = useSelection(run, address);
  const current = TABS.find(([key]) => key === address.get("tab")) ?? TABS[0];
  return (
    <>
      <div class="bar">
        <nav class="tabs" aria-label="Views">
          {TABS.map(([key, title]) => (
            <a key={key} href={within({ tab: key })} aria-current={key === current?.[0] ? "page" : undefined}>
              {title}
            </a>
          ))}
        </nav>
        <Controls selection={selection} />
      </div>
      <div class="views">
        {current?.[2].map((View, index) => (
          <ErrorBoundary key={`${current[0]} ${index}`}>
            <View selection={selection} />
          </ErrorBoundary>
        ))}
      </div>
    </>
  );
}
