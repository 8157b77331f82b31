import { useCallback, useEffect, useLayoutEffect, useState } from "preact/hooks";
import { link, useAddress } from "./address";
import { ComparePage } from "./compare";
import { counted } from "./format";
import { Badge, ErrorBoundary, Problem } from "./parts";
import { RunPage } from "./run";
import { callApi, isReport } from "./server";
import { SetupPage } from "./setup/setup";
import { StudyPage } from "./study";
import { THEMES, ThemeContext } from "./theme";
import type { Entry, Responses, StudyEntry } from "./types";

const POLL_MS = 1000;

function useRuns() {
  const [state, setState] = useState<{ list?: Responses["runs"]; error?: string }>({});
  const refresh = useCallback(async () => {
    const update = await callApi("runs").then(
      (list) => ({ list, error: undefined }),
      (error: Error) => ({ error: error.message }),
    );
    setState((old) => (JSON.stringify({ ...old, ...update }) === JSON.stringify(old) ? old : { ...old, ...update }));
  }, []);
  useEffect(() => {
    const poll = async () => {
      if (!document.hidden) await refresh();
      if (!isReport) setTimeout(poll, POLL_MS);
    };
    refresh().then(() => isReport || setTimeout(poll, POLL_MS));
  }, [refresh]);
  return { ...state, refresh };
}

function useDark(): [boolean, () => void] {
  const savedTheme = isReport ? null : localStorage.getItem("theme");
  const [isDark, setDark] = useState(
    savedTheme ? savedTheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches,
  );
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
  }, [isDark]);
  const toggle = () => {
    if (!isReport) localStorage.setItem("theme", isDark ? "light" : "dark");
    setDark(!isDark);
  };
  return [isDark, toggle];
}

function RunLink({ entry, isCurrent }: { entry: Entry; isCurrent: boolean }) {
  const { name, status, round = -1, rounds, score, clients } = entry;
  const progress = rounds === undefined || round < 0 ? "" : `round ${round} of ${rounds}`;
  return (
    <a href={link({ run: name })} aria-current={isCurrent ? "page" : undefined}>
      <strong>{name}</strong>
      <span>
        {status !== "finished" && <Badge kind={status} />} {score ?? progress}
        {status === "finished" && clients !== undefined && ` · ${counted(clients, "client")}`}
      </span>
    </a>
  );
}

export function App() {
  const address = useAddress();
  const { list, error, refresh } = useRuns();
  const [isDark, toggleTheme] = useDark();
  const runs = list?.runs ?? [];
  const studies = list?.studies ?? [];
  const isInStudy = (run: Entry) =>
    studies.some((each) => run.name.startsWith(each.name === "." ? "runs/" : `${each.name}/runs/`));
  const name = address.get("run") ?? runs.find((each) => !isInStudy(each))?.name;
  const study = address.get("study") ?? (name === undefined ? studies[0]?.name : undefined);
  const page = (!isReport && address.get("page")) || (study ? "study" : name === undefined ? "new" : "run");
  useEffect(() => {
    document.title = `${{ run: name, new: "New run", study: "Study" }[page] ?? "Compare"} · fedloom`;
    // The first run of the list is only a default until the address names it.
    if (page === "run" && !address.has("run")) location.replace(link({ ...Object.fromEntries(address), run: name }));
  }, [page, name, address]);
  return (
    <ThemeContext.Provider value={THEMES[isDark ? "dark" : "light"]}>
      <nav class="side" aria-label="Runs">
        <div class="brand">fedloom</div>
        {!isReport && (
          <div class="actions">
            <a class="button primary" href={link({ page: "new" })}>
              New run
            </a>
            <a class="button" href={link({ page: "compare", runs: runs.slice(0, 2).map((each) => each.name) })}>
              Compare
            </a>
          </div>
        )}
        <div class="runs">
          {studies.map((each) => (
            <a
              key={each.name}
              href={link({ study: each.name })}
              aria-current={each.name === study ? "page" : undefined}
            >
              <strong>{each.name === "." ? each.title : each.name}</strong>
              <span>
                Study · {each.done} of {counted(each.jobs, "job")}
              </span>
            </a>
          ))}
          {runs
            .filter((entry) => entry.name === name || !isInStudy(entry))
            .map((entry) => (
              <RunLink key={entry.name} entry={entry} isCurrent={page === "run" && entry.name === name} />
            ))}
          {list && !runs.length && !studies.length && <p class="hint">No runs yet in {list.folder}.</p>}
        </div>
        <button type="button" onClick={toggleTheme}>
          {isDark ? "Light" : "Dark"} theme
        </button>
      </nav>
      <main>
        {error && <Problem>{error}</Problem>}
        {list && (
          <ErrorBoundary
            key={JSON.stringify([page, page === "run" && name, study, address.get("from"), address.get("without")])}
          >
            <Page {...{ page, name, study, studies, runs, address, refresh }} />
          </ErrorBoundary>
        )}
      </main>
    </ThemeContext.Provider>
  );
}

interface PageProps {
  page: string;
  name?: string;
  study?: string;
  studies: StudyEntry[];
  runs: Entry[];
  address: URLSearchParams;
  refresh: () => Promise<void>;
}

function Page({ page, name, study = "", studies, runs, address, refresh }: PageProps) {
  if (page === "study") return <StudyPage name={study} studies={studies} />;
  if (page === "new") return <SetupPage {...{ runs, address, refresh }} />;
  if (page === "compare") return <ComparePage {...{ runs, address }} />;
  const entry = runs.find((each) => each.name === name);
  if (!entry) return <Problem>There is no run named {name}. Choose one from the list.</Problem>;
  return <RunPage {...{ entry, runs, address, refresh }} />;
}
