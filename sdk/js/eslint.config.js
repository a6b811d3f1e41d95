// The tools are installed outside the checkout. Unlike `import`, `require` finds them through NODE_PATH.
import { createRequire } from "node:module";

const require = createRequire(import.meta.url);
const globals = require("globals");

export default [
  require("@eslint/js").configs.recommended,
  { files: ["sdk/**"], languageOptions: { globals: globals["shared-node-browser"] } },
  { files: ["agent/**"], languageOptions: { globals: globals.browser } },
];
