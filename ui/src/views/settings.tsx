import { Card, Command, Empty, Sentences } from "../parts";
import type { RunSelection } from "../selection";
import { isReport } from "../server";

const IN_REPORT = " A report names files without their folders, and shows … for columns and free text.";

export const settingText = (value: unknown) => [value ?? []].flat().join(", ") || "–";

export function Settings({ selection: { run } }: { selection: RunSelection }) {
  const settings = Object.entries(run.settings).filter(([, value]) => settingText(value) !== "–");
  return (
    <>
      <Card title="Command line" hint={`The settings that this run was given.${isReport ? IN_REPORT : ""}`} isWide>
        <Command text={run.command} />
      </Card>
      <Card title="Set-up" hint="What the run said as it started." isWide>
        {run.notes.length ? (
          <Sentences sentences={run.notes} />
        ) : (
          <Empty>Left out of this report, since it names files and may quote them.</Empty>
        )}
      </Card>
      <Card title="All settings" hint="Those in bold were given. The rest are defaults, or were inferred." isWide>
        <dl class="settings">
          {settings.map(([key, value]) => (
            <div key={key} class={key in run.values ? "given" : ""}>
              <dt>{key}</dt>
              <dd>{settingText(value)}</dd>
            </div>
          ))}
        </dl>
      </Card>
    </>
  );
}
