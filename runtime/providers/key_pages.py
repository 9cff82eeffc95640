"""The web pages on which a user creates an API key, by provider."""

KEY_PAGES = {
    "deepseek": "https://platform.deepseek.com/api_keys",
    "openai": "https://platform.openai.com/api-keys",
    "azure": "https://ai.azure.com",
    "anthropic": "https://console.anthropic.com/settings/keys",
    "openrouter": "https://openrouter.ai/keys",
    "zai": "https://z.ai/manage-apikey/apikey-list",
    "zai-coding": "https://z.ai/manage-apikey/apikey-list",
    "zai-cn": "https://open.bigmodel.cn/usercenter/apikeys",
    "zai-coding-cn": "https://open.bigmodel.cn/usercenter/apikeys",
    "moonshot": "https://platform.moonshot.ai/console/api-keys",
    "moonshot-cn": "https://platform.moonshot.cn/console/api-keys",
    "kimi-coding": "https://www.kimi.com/code/console",
    "minimax": "https://platform.minimax.io",
    "minimax-cn": "https://platform.minimaxi.com",
    "xai": "https://console.x.ai",
    "gemini": "https://aistudio.google.com/apikey",
    "qwen": "https://modelstudio.console.alibabacloud.com",
    "qwen-cn": "https://bailian.console.aliyun.com",
    "mistral": "https://console.mistral.ai/api-keys",
    "groq": "https://console.groq.com/keys",
}
