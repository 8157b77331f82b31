import { useState } from "preact/hooks";
import { bytes, fileName } from "../format";
import { Card, Problem } from "../parts";
import { upload } from "../server";

interface Props {
  known: string[];
  limit: number;
  chosen: string[];
  onChange: (files: string[]) => void;
}

export function Files({ known, limit, chosen, onChange }: Props) {
  const [files, setFiles] = useState([...new Set([...chosen, ...known])]);
  const [state, setState] = useState<{ sending?: string; error?: string }>({});
  const send = async (picked: File[]) => {
    const paths: string[] = [];
    try {
      for (const file of picked) {
        if (file.size > limit)
          throw new Error(`${file.name} is over ${bytes(limit)}. Copy it into uploads/ in the runs folder.`);
        setState({ sending: file.name });
        paths.push((await upload(file)).path);
      }
      setState({});
    } catch (error) {
      setState({ error: (error as Error).message });
    }
    setFiles((old) => [...new Set([...paths, ...old])]);
    if (paths.length) onChange([...new Set(paths)]);
  };
  const toggle = (path: string) =>
    onChange(chosen.includes(path) ? chosen.filter((each) => each !== path) : [...chosen, path]);
  const isAmbiguous = (path: string) => files.some((other) => other !== path && fileName(other) === fileName(path));
  return (
    <Card
      title="Data"
      hint={`One file is partitioned among the clients; several are one client each. An upload may have up to ${bytes(limit)}.`}
    >
      <div class="checks files">
        {files.map((path) => (
          <label key={path} title={path}>
            <input type="checkbox" checked={chosen.includes(path)} onChange={() => toggle(path)} />{" "}
            {isAmbiguous(path) ? path : fileName(path)}
          </label>
        ))}
      </div>
      <input
        type="file"
        aria-label="Upload files"
        multiple
        onChange={(event) => send([...(event.currentTarget.files ?? [])])}
      />
      {state.sending && <p role="status">Uploading {state.sending}…</p>}
      {state.error && <Problem>{state.error}</Problem>}
    </Card>
  );
}
