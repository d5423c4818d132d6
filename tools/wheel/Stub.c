// A tool whose code is in libattn.
int ATTN_MAIN(int argc, char **argv);

int main(int argc, char **argv) { return ATTN_MAIN(argc, argv); }
