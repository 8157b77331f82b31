import { defineConfig } from "vite";

// One classic script and one style sheet under fixed names, so that a report can hold them inline.
export default defineConfig({
  build: {
    outDir: "../src/fedloom/web/static",
    emptyOutDir: true,
    cssCodeSplit: false,
    modulePreload: false,
    chunkSizeWarningLimit: 1000,
    license: { fileName: "licenses.md" },
    rolldownOptions: {
      input: "src/main.tsx",
      output: { format: "iife", entryFileNames: "app.js", assetFileNames: "app[extname]" },
    },
  },
});
