//! The languages that Whisper knows.

/// Each one's code, with its name in OpenAI's API.
const LANGUAGES: &str = "\
    af:afrikaans,am:amharic,ar:arabic,as:assamese,az:azerbaijani,ba:bashkir,be:belarusian,bg:bulgarian,\
    bn:bengali,bo:tibetan,br:breton,bs:bosnian,ca:catalan,cs:czech,cy:welsh,da:danish,de:german,el:greek,\
    en:english,es:spanish,et:estonian,eu:basque,fa:persian,fi:finnish,fo:faroese,fr:french,gl:galician,\
    gu:gujarati,ha:hausa,haw:hawaiian,he:hebrew,hi:hindi,hr:croatian,ht:haitian creole,hu:hungarian,\
    hy:armenian,id:indonesian,is:icelandic,it:italian,ja:japanese,jw:javanese,ka:georgian,kk:kazakh,\
    km:khmer,kn:kannada,ko:korean,la:latin,lb:luxembourgish,ln:lingala,lo:lao,lt:lithuanian,lv:latvian,\
    mg:malagasy,mi:maori,mk:macedonian,ml:malayalam,mn:mongolian,mr:marathi,ms:malay,mt:maltese,my:myanmar,\
    ne:nepali,nl:dutch,nn:nynorsk,no:norwegian,oc:occitan,pa:punjabi,pl:polish,ps:pashto,pt:portuguese,\
    ro:romanian,ru:russian,sa:sanskrit,sd:sindhi,si:sinhala,sk:slovak,sl:slovenian,sn:shona,so:somali,\
    sq:albanian,sr:serbian,su:sundanese,sv:swedish,sw:swahili,ta:tamil,te:telugu,tg:tajik,th:thai,\
    tk:turkmen,tl:tagalog,tr:turkish,tt:tatar,uk:ukrainian,ur:urdu,uz:uzbek,vi:vietnamese,yi:yiddish,\
    yo:yoruba,yue:cantonese,zh:chinese";

/// Codes that a browser gives, with Whisper's for the same language.
const ALIASES: &str = "nb:no,jv:jw,fil:tl";

fn entries(list: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    list.split(',').filter_map(|entry| entry.split_once(':'))
}

/// Whisper's code for a language's tag, such as `de` or `de-AT`, or for its English name.
pub fn code_for(language: &str) -> Option<&'static str> {
    let language = language.split(['-', '_']).next()?;
    let is_named = |text: &str| text.eq_ignore_ascii_case(language);
    let alias = entries(ALIASES).find_map(|(alias, code)| is_named(alias).then_some(code));
    alias.or_else(|| {
        entries(LANGUAGES).find_map(|(code, name)| (is_named(code) || is_named(name)).then_some(code))
    })
}

pub fn name_of(code: &str) -> &str {
    entries(LANGUAGES).find(|entry| entry.0 == code).map_or(code, |entry| entry.1)
}
