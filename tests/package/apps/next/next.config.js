export default { output: "export", basePath: "/base" };
