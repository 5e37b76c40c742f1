import react from "@vitejs/plugin-react";

export default {
  plugins: [react()],
  // Optional: these headers let the model use threads.
  server: {
    headers: { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" },
  },
};
